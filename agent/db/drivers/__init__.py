"""What differs between the database drivers: their connections and their errors."""
