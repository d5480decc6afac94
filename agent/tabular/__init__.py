"""Reading and writing of CSV and Excel tables."""
