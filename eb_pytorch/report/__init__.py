"""Turn results into documents, and documents into text, Markdown, HTML, CSV or a trace."""
