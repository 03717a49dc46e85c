"""Sphinx's settings for the manual. From the root of a clone:

sphinx-build -W -c docs/site docs build/manual
"""

import sys
from pathlib import Path

from mokosh import __version__

sys.path.insert(0, str(Path(__file__).parent))

project = "Mokosh"
release = __version__
extensions = ["myst_parser", "manual"]
exclude_patterns = ["site"]
nitpicky = True

myst_enable_extensions = ["deflist"]
myst_heading_anchors = 4  # the anchors that GitHub gives to headings
highlight_language = "text"
smartquotes = False  # it would make a dash of the two hyphens of an option
add_module_names = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = project
html_static_path = ["static"]
html_css_files = ["manual.css"]
html_copy_source = html_show_copyright = html_show_sphinx = False
html_use_index = html_domain_indices = False
html_show_search_summary = False  # it would fetch the pages, which a browser refuses for files
