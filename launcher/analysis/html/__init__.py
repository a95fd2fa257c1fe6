"""The HTML, SVG and Markdown of reports."""
