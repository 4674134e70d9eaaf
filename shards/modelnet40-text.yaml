# The download named modelnet40_normal_resampled.
title: ModelNet40 (resampled)
family: modelnet-text
rank: 0
layout: modelnet-text
up_axis: y
markers: [modelnet40_shape_names.txt, modelnet40_train.txt]
labels_file: modelnet40_shape_names.txt
splits: {train: modelnet40_train.txt, test: modelnet40_test.txt}
expected: {train: 9843, test: 2468}
