"""Where drafts come from. Each file is one `Source`, and table.py says which of them a pair gets."""
