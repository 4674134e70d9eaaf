# Both downloads: shapenetcore_partanno_segmentation_benchmark_v0, and the same with _normal.
title: ShapeNetPart
layout: shapenetpart
up_axis: y
markers: [synsetoffset2category.txt, train_test_split/shuffled_train_file_list.json]
labels_file: synsetoffset2category.txt
splits:
  train: train_test_split/shuffled_train_file_list.json
  val: train_test_split/shuffled_val_file_list.json
  test: train_test_split/shuffled_test_file_list.json
expected: {train: 12137, val: 1870, test: 2874}
# Part ids 0 to 49 run through the categories in this order.
categories:
  "02691156": {name: Airplane, parts: 4}
  "02773838": {name: Bag, parts: 2}
  "02954340": {name: Cap, parts: 2}
  "02958343": {name: Car, parts: 4}
  "03001627": {name: Chair, parts: 4}
  "03261776": {name: Earphone, parts: 3}
  "03467517": {name: Guitar, parts: 3}
  "03624134": {name: Knife, parts: 2}
  "03636649": {name: Lamp, parts: 4}
  "03642806": {name: Laptop, parts: 2}
  "03790512": {name: Motorbike, parts: 6}
  "03797390": {name: Mug, parts: 2}
  "03948459": {name: Pistol, parts: 3}
  "04099429": {name: Rocket, parts: 3}
  "04225987": {name: Skateboard, parts: 3}
  "04379243": {name: Table, parts: 3}
