# Each stage trains on from the one before it. `mixture` counts its prompts, and `flags` go to `mercury convert`.
- mixture: {support: 350, other_banks: 20, other_businesses: 70, general: 220, sums: 40}
  flags: --questions 1300 --epochs 4
- mixture: {support: 1500, other_banks: 30, other_businesses: 110, general: 300, sums: 50}
  flags: --questions 2200 --epochs 2 --workers 2 --batch-size 32
- mixture: {support: 1500, other_banks: 25, other_businesses: 80, general: 200, sums: 30}
  flags: --questions 1400 --epochs 2 --batch-size 32
