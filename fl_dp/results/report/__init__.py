"""Pages, plots and tables, built from run folders alone. None of it needs torch."""
