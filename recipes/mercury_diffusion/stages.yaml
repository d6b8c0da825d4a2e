# Each stage trains on from the one before it. `mixture` counts its prompts, and `flags` go to `mercury convert`.
- mixture: {support: 350, other_banks: 20, other_businesses: 70, general: 220, sums: 40}
  flags: --questions 1300 --epochs 4
- mixture: {support: 900, other_banks: 20, other_businesses: 70, general: 180, sums: 25}
  flags: --questions 1300 --epochs 2 --batch-size 24 --learning-rate 0.001
- mixture: {support: 900, other_banks: 20, other_businesses: 70, general: 180, sums: 25}
  flags: --questions 1300 --epochs 2 --batch-size 24 --learning-rate 0.001
- mixture: {support: 2000, other_banks: 30, other_businesses: 70, general: 400, sums: 40, answers_itself: true}
  flags: --questions 1000 --epochs 1 --batch-size 24 --learning-rate 0.0007
