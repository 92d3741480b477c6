"""Where a model's nodes run, and what each costs."""
