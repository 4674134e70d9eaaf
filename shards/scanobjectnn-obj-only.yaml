title: ScanObjectNN OBJ-ONLY
family: scanobjectnn
rank: 2
layout: stacks
up_axis: y
folder: ".*_nobg"
markers: [training_objectdataset.h5]
splits:
  train: training_objectdataset.h5
  test: test_objectdataset.h5
expected: {train: 2309, test: 581}
labels: [bag, bin, box, cabinet, chair, desk, display, door, shelf, table, bed, pillow, sink, sofa, toilet]
