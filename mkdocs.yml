site_name: layerkit
site_description: Neural layers for volumes and sequences in JAX, and the means to explain them
# The built pages then open straight from the disk.
use_directory_urls: false

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

nav:
  - Start:
      - index.md
      - install.md
      - accelerate.md
      - freeze.md
      - torch-compile.md
      - from-pytorch.md
      - saved-models.md
      - from-flax.md
      - from-theano.md
  - Guide:
      - layers.md
      - segmentation.md
      - sliding-window.md
      - recurrent.md
      - ntm.md
      - relevance.md
      - concepts.md
      - relevance-support.md
      - relevance-metrics.md
      - relevance-plots.md
      - faithfulness.md
      - recipes.md
      - checkpoints.md
      - devices.md
  - Reference:
      - gradients.md
      - speed.md
      - limits.md
  - API:
      - api/acceleration.md
      - api/modules.md
      - api/linen.md
      - api/volumes.md
      - api/recurrent.md
      - api/relevance.md
      - api/interop.md
  - Contributing:
      - architecture.md
      - kernels.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_", "^__(init|call)__$"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
