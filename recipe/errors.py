class RecipeError(Exception):
    """A problem that the user can fix. Commands print it as one line, without a traceback."""
