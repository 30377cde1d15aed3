"""Sphinx's settings. scripts/docs builds the site."""

import discjax

project = "discjax"
author = "The discjax contributors"
release = discjax.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 4  # the links to headings that work on a code host work here too

default_role = "py:obj"  # `name` in a docstring links to that name, if it is documented
autodoc_default_options = {"members": True}
autodoc_typehints = "none"  # the docstrings give the shapes, which say more
autodoc_preserve_defaults = True
napoleon_google_docstring = False
napoleon_use_ivar = True
napoleon_use_param = False
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False


def _skip_member(app, what, name, member, skip, options):
    """Leave out scikit-learn's own methods, and the fields that a named tuple's docstring lists."""
    foreign = str(getattr(member, "__module__", "")).startswith("sklearn")
    field = str(member.__doc__).startswith("Alias for field")
    return skip or foreign or field


def setup(app):
    app.connect("autodoc-skip-member", _skip_member)
