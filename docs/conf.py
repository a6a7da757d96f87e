from importlib.metadata import version as installed

project = "wsqueue"
release = installed(project)
extensions = ["sphinx.ext.autodoc"]
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
html_show_copyright = False
html_theme_options = {"page_width": "1100px"}
exclude_patterns = ["_build", "examples"]
