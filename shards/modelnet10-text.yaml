# The download named modelnet40_normal_resampled.
title: ModelNet10 (resampled)
family: modelnet-text
rank: 1
layout: modelnet-text
up_axis: y
markers: [modelnet10_shape_names.txt, modelnet10_train.txt]
labels_file: modelnet10_shape_names.txt
splits: {train: modelnet10_train.txt, test: modelnet10_test.txt}
expected: {train: 3991, test: 908}
