"""Speech corpora: finding their files, converting them, and fitting vocabulary and statistics."""
