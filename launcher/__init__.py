"""How a job starts and stops: the svface command, its ranks and their signals."""
