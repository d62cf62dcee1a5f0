name: beamviz
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch-cpu=2.13
  - ipykernel>=7.4 # in earlier releases, Interrupt does not reach a widget's callback
  - pip
