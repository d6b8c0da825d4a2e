# Each stage trains on from the one before it. `mixture` counts its prompts, and `flags` go to `mercury convert`.
- mixture: {support: 350, other_banks: 20, other_businesses: 70, general: 220, sums: 40}
  flags: --questions 1300 --epochs 4
- mixture: {support: 900, other_banks: 20, other_businesses: 70, general: 180, sums: 25}
  flags: --questions 1300 --epochs 2 --batch-size 24 --learning-rate 0.001
- mixture: {support: 900, other_banks: 20, other_businesses: 70, general: 180, sums: 25}
  flags: --questions 1300 --epochs 2 --batch-size 24 --learning-rate 0.001
- mixture: {support: 2000, other_banks: 30, other_businesses: 70, general: 400, sums: 40, answers_itself: true}
  flags: --questions 1000 --epochs 1 --batch-size 24 --learning-rate 0.0007
- mixture: {support: 1100, other_banks: 20, other_businesses: 70, general: 550, sums: 200}
  flags: --questions 1500 --epochs 1 --batch-size 24 --learning-rate 0.0007
- mixture: {support: 0, reworded: 1700, other_banks: 40, other_businesses: 80, general: 350, sums: 120, instructions: 45, tasks: 750}
  flags: --questions 1500 --epochs 1 --batch-size 24 --learning-rate 0.0007 --rank 64
- mixture: {support: 0, reworded: 1800, other_banks: 40, other_businesses: 80, general: 300, sums: 120, instructions: 36, tasks: 550}
  flags: --questions 1300 --epochs 1 --batch-size 24 --learning-rate 0.0005
- mixture: {support: 0, reworded: 2200, other_banks: 60, other_businesses: 110, general: 400, sums: 120, instructions: 40, tasks: 550}
  flags: --questions 1900 --epochs 1 --batch-size 24 --learning-rate 0.0005
- mixture: {support: 0, reworded: 1900, other_banks: 55, other_businesses: 100, general: 350, sums: 100, instructions: 36, tasks: 480}
  flags: --questions 1700 --epochs 1 --batch-size 24 --learning-rate 0.0004
- mixture: {support: 1400, reworded: 1000, other_banks: 40, other_businesses: 80, general: 400, sums: 80, instructions: 24, tasks: 400, answers_itself: true}
  flags: --questions 1300 --epochs 1 --batch-size 24 --learning-rate 0.0004
