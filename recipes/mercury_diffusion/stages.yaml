# Each stage trains on from the one before it. `mixture` counts its prompts, and `flags` go to `mercury convert`.
- mixture: {support: 350, other_banks: 20, other_businesses: 70, general: 220, sums: 40}
  flags: --questions 1300 --epochs 4
