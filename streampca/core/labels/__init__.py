"""Labels of the rows and the columns: ids, times, names and coordinates."""
