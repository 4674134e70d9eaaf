title: ModelNet10 (meshes)
family: modelnet-meshes
rank: 1
layout: folders
up_axis: z
markers: [bathtub/train/bathtub_0001.off]
absent: [airplane/train/airplane_0001.off]
expected: {train: 3991, test: 908}
