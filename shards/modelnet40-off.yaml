title: ModelNet40 (meshes)
family: modelnet-meshes
layout: folders
up_axis: z
markers: [airplane/train/airplane_0001.off]
expected: {train: 9843, test: 2468}
