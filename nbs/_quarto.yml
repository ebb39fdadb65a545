# The site that `make docs` builds. tools/site_pages.py writes its folder api/.
project:
  type: website
  output-dir: _docs

execute:
  enabled: false

format:
  html:
    theme: cosmo
    toc: true
    code-overflow: wrap
    tbl-colwidths: false
    include-in-header:
      text: "<style>main img { max-width: 100%; height: auto; }</style>"
    grid:
      body-width: 1000px

website:
  title: mouse_feats
  page-navigation: true
  navbar:
    background: primary
    search: true
    left:
      - text: Tutorials
        href: tutorials/01_getting_started.ipynb
      - text: Guides
        href: guides/importing.ipynb
      - text: Commands
        href: guides/commands.ipynb
      - text: API
        href: api/00_index.ipynb
      - text: Accuracy
        href: guides/accuracy.ipynb
  sidebar:
    style: floating
    collapse-level: 1
    contents:  # not nbdev's sidebar, whose links lose the numbers of our folders
      - index.ipynb
      - section: Tutorials
        contents: tutorials/*.ipynb
      - section: Guides
        contents: guides/*.ipynb
      - section: API
        contents: api/*.ipynb
      - section: Source
        contents:
          - auto: "[0-9]*/*.ipynb"
          - 13_demo.ipynb
          - 15_api.ipynb
