# PointNet's modelnet40_ply_hdf5_2048, known by its five training files. Other copies in this
# layout may have another up axis, so they are read without a recipe.
title: ModelNet40 (HDF5)
layout: folders
up_axis: y
markers: [ply_data_train4.h5, ply_data_test1.h5, shape_names.txt]
expected: {train: 9840, test: 2468}
