name: napari-nlbayes
display_name: NL-Bayes
categories: ["Image Processing"]
contributions:
  commands:
    - id: napari-nlbayes.denoise
      title: Denoise an image layer
      python_name: napari_nlbayes.plugin.denoise_widget:DenoiseWidget
    - id: napari-nlbayes.train
      title: Train a prior on noisy images
      python_name: napari_nlbayes.plugin.train_widget:TrainWidget
    - id: napari-nlbayes.confocal_sample
      title: Simulate a confocal stack
      python_name: napari_nlbayes.plugin.samples:confocal_stack
  widgets:
    - command: napari-nlbayes.denoise
      display_name: Denoise
      tabify: true
    - command: napari-nlbayes.train
      display_name: Train prior
      tabify: true
  sample_data:
    - command: napari-nlbayes.confocal_sample
      key: confocal
      display_name: Simulated confocal stack
