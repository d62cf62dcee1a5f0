name: beamviz
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch-cpu=2.13
  - pip
