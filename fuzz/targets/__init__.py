"""A target has `seeds()`, and `check(data)`, which raises if the input shows a bug.

None imports atheris, so the tests can run them.
"""
