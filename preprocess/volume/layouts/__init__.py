"""One module a layout. Each has `recognises` and `cases`."""
