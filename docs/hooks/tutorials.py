"""A MkDocs hook that runs the tutorials and adds them to the site, so that their outputs are never committed."""

import hashlib
import logging
import re
import shutil
import tempfile
from pathlib import Path

import nbclient
import nbformat
from mkdocs.structure.files import File
from nbconvert import MarkdownExporter
from traitlets.config import Config

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted((ROOT / "tutorials").glob("*.ipynb"))
CACHE = ROOT / ".tutorials_cache"

log = logging.getLogger("mkdocs.hooks.tutorials")

# Printed text gets its own style, and a progress bar is a widget, which needs a running kernel.
TEMPLATE = """
{% extends "index.md.j2" %}
{% block stream %}
<pre class="output">{{ output.text | strip_ansi | e }}</pre>
{% endblock %}
{% block data_text scoped %}
{% if "application/vnd.jupyter.widget-view+json" not in output.data %}
<pre class="output">{{ output.data["text/plain"] | e }}</pre>
{% endif %}
{% endblock %}
{% block data_html scoped %}
<div class="output">{{ output.data["text/html"] }}</div>
{% endblock %}
{% block data_png %}
![A plot made by the code above](data:image/png;base64,{{ output.data["image/png"] | trim }})
{% endblock %}
"""


def execute(notebook):
    """Run a notebook in a new folder that has the files which the tutorials read."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT / "tutorials" / "sine", Path(folder, "sine"))
        # With a socket file, the kernel does not warn that its TCP ports are unencrypted.
        config = Config(KernelManager={"transport": "ipc", "ip": str(Path(folder, "kernel"))})
        return nbclient.execute(notebook, cwd=folder, timeout=300, coalesce_streams=True, config=config)


def read_with_outputs(path):
    """Run a tutorial, unless it has already run with the same content and the same library."""
    sources = [path, *sorted(ROOT.glob("tutorials/sine/*.*")), *sorted(ROOT.glob("batchflow_lite/**/*.py"))]
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    cached = CACHE / path.name
    if cached.exists() and (notebook := nbformat.read(cached, 4)).metadata.digest == digest:
        return notebook
    log.info("Running %s", path.name)
    notebook = execute(nbformat.read(path, 4))
    notebook.metadata.digest = digest
    CACHE.mkdir(exist_ok=True)
    nbformat.write(notebook, cached)
    return notebook


def to_markdown(notebook):
    return MarkdownExporter(raw_template=TEMPLATE).from_notebook_node(notebook)[0]


def on_files(files, config):
    for path in NOTEBOOKS:
        notebook = read_with_outputs(path) if config.extra["run_tutorials"] else nbformat.read(path, 4)
        files.append(File.generated(config, f"tutorials/{path.stem}.md", content=to_markdown(notebook)))


def on_page_markdown(markdown, **_):
    """Point a link to a notebook, which works in the repository, at that notebook's page."""
    return re.sub(r"\]\(\.\./(tutorials/\w+)\.ipynb\)", r"](\1.md)", markdown)
