title: ShapeNet55
layout: shapenet55
up_axis: y
markers: [ShapeNet-55/train.txt]
splits: {train: ShapeNet-55/train.txt, test: ShapeNet-55/test.txt}
expected: {train: 41952, test: 10518}
