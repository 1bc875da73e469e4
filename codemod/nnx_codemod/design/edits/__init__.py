"""Turns the plans of a family of classes into `Edits` of the files: what is named, kept, moved and written."""
