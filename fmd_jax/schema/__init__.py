"""What the data is: roles, types, spellings, clocks and identifiers. Inferred once, shown, and open to editing."""
