# The site that `make docs` builds.
project:
  type: website
  output-dir: _docs

execute:
  enabled: false

format:
  html:
    theme: cosmo
    toc: true

website:
  title: mouse_feats
  navbar:
    background: primary
    search: true
    left:
      - text: Your own files
        href: guides/importing.ipynb
      - text: Accuracy
        href: guides/accuracy.ipynb
      - text: Performance
        href: guides/performance.ipynb
      - text: Working on the code
        href: guides/contributing.ipynb
  sidebar:
    style: floating
    collapse-level: 1
    contents:  # not nbdev's sidebar, whose links lose the numbers of our folders
      - index.ipynb
      - section: Guides
        contents: guides/*.ipynb
      - section: Source
        contents:
          - auto: "[0-9]*.ipynb"  # in every folder
