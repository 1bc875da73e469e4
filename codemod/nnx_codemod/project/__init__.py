"""The files of a project, and what their names refer to."""
