"""Everything that is put into words: messages, notes and causes, and the report in each format."""
