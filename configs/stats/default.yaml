every: 10  # steps; 0: never
