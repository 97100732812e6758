"""One file for each algorithm. `base.Algorithm` is what each offers the driver."""
