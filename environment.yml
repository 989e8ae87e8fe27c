# For those who prefer conda to `make install`, or have no C++ compiler:
#   conda env create -f environment.yml && conda activate gsvln
name: gsvln
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - pip
  - make
  - gxx_linux-64=14
  - pip:
      - -e .[dev]
