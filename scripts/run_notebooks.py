"""Execute the notebooks. With --save, keep their new outputs."""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

for path in sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb")):
    notebook = nbformat.read(path, as_version=4)
    where = {"metadata": {"path": str(path.parent)}}
    NotebookClient(notebook, timeout=600, resources=where, record_timing=False).execute()
    if "--save" in sys.argv:
        # Other libraries' warnings speak of the machine that ran them.
        for cell in notebook.cells:
            if "outputs" in cell:
                cell.outputs = [out for out in cell.outputs if out.get("name") != "stderr"]
        nbformat.write(notebook, path)
    print(f"{path.name} ran")
