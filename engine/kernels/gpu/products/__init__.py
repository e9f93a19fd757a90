"""Matrix products. `tuning.py` finds which method is fastest for each shape and number of rows."""
