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
    - id: napari-nlbayes.find_outliers
      title: Find outliers in fibre-bundle frames
      python_name: napari_nlbayes.plugin.fibre_widget:FibreWidget
    - id: napari-nlbayes.fibre_sample
      title: Simulate a fibre-bundle video
      python_name: napari_nlbayes.plugin.samples:fibre_video
    - id: napari-nlbayes.read_video
      title: Open an AVI or MP4 video
      python_name: napari_nlbayes.plugin.reader:get_reader
  readers:
    - command: napari-nlbayes.read_video
      filename_patterns: ["*.avi", "*.mp4"]
  widgets:
    - command: napari-nlbayes.denoise
      display_name: Denoise
      tabify: true
    - command: napari-nlbayes.train
      display_name: Train prior
      tabify: true
    - command: napari-nlbayes.find_outliers
      display_name: Fibre outliers
      tabify: true
  sample_data:
    - command: napari-nlbayes.confocal_sample
      key: confocal
      display_name: Simulated confocal stack
    - command: napari-nlbayes.fibre_sample
      key: fibres
      display_name: Simulated fibre video
