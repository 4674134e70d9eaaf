title: ScanObjectNN PB-T50-RS
family: scanobjectnn
rank: 0
layout: stacks
up_axis: y
folder: "(?!.*_nobg$).*"
markers: [training_objectdataset_augmentedrot_scale75.h5]
splits:
  train: training_objectdataset_augmentedrot_scale75.h5
  test: test_objectdataset_augmentedrot_scale75.h5
expected: {train: 11416, test: 2882}
labels: [bag, bin, box, cabinet, chair, desk, display, door, shelf, table, bed, pillow, sink, sofa, toilet]
