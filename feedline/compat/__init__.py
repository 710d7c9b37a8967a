"""One module for each package whose private names feedline uses. tests/compat fails plainly when one of them goes."""
