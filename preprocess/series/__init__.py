"""Time series: reading tables as people save them, and cutting them by time."""
