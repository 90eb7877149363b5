"""Surface meshes of masks. The worker process also imports this module, so it does not use Slicer."""

from typing import Any

import numpy as np
from vtkmodules.util.numpy_support import numpy_to_vtk, numpy_to_vtkIdTypeArray, vtk_to_numpy
from vtkmodules.vtkCommonCore import vtkPoints
from vtkmodules.vtkCommonDataModel import vtkCellArray, vtkImageData, vtkPolyData
from vtkmodules.vtkFiltersCore import vtkFlyingEdges3D, vtkPolyDataNormals, vtkWindowedSincPolyDataFilter

from lungcad_core.progress import Progress

Mesh = dict[str, np.ndarray]
"""`points` and `normals` as (N, 3) arrays, and `triangles` as an (M, 3) array of point indices."""


def extract_mesh(mask: np.ndarray, ijk_to_ras: np.ndarray, smooth: bool) -> Mesh:
    """The closed surface of `mask`, in the coordinates that `ijk_to_ras` gives to its (column, row, slice) indices."""
    padded = np.pad(mask, 1).astype(np.uint8)
    image = vtkImageData()
    image.SetDimensions(padded.shape[::-1])
    image.GetPointData().SetScalars(numpy_to_vtk(padded.ravel()))
    contour = vtkFlyingEdges3D()
    contour.SetInputData(image)
    contour.SetValue(0, 0.5)
    contour.ComputeNormalsOff()
    contour.Update()
    surface = contour.GetOutput()
    if surface.GetNumberOfPoints() == 0:
        return {"points": np.zeros((0, 3)), "normals": np.zeros((0, 3)), "triangles": np.zeros((0, 3), int)}

    points = (vtk_to_numpy(surface.GetPoints().GetData()) - 1) @ ijk_to_ras[:3, :3].T + ijk_to_ras[:3, 3]
    surface.GetPoints().SetData(numpy_to_vtk(np.ascontiguousarray(points), deep=True))
    if smooth:
        smoother = vtkWindowedSincPolyDataFilter()
        smoother.SetInputData(surface)
        smoother.SetNumberOfIterations(20)
        smoother.SetPassBand(0.02)
        smoother.NormalizeCoordinatesOn()
        smoother.Update()
        surface = smoother.GetOutput()
    normals_filter = vtkPolyDataNormals()
    normals_filter.SetInputData(surface)
    normals_filter.SplittingOff()
    normals_filter.ConsistencyOff()
    normals_filter.Update()
    surface = normals_filter.GetOutput()
    normals = vtk_to_numpy(surface.GetPointData().GetNormals()).copy()
    triangles = vtk_to_numpy(surface.GetPolys().GetConnectivityArray()).reshape(-1, 3).copy()
    if np.linalg.det(ijk_to_ras[:3, :3]) < 0:  # A reflection turns the surface inside out.
        normals = -normals
        triangles = triangles[:, ::-1]
    return {"points": vtk_to_numpy(surface.GetPoints().GetData()).copy(), "normals": normals, "triangles": triangles}


def extract_meshes(masks: dict[str, dict[str, Any]], progress: Progress) -> dict[str, Mesh]:
    """The job behind the 3D view. Each value of `masks` has the keys `mask` and `ijk_to_ras`."""
    meshes = {}
    for index, (name, arguments) in enumerate(masks.items()):
        progress(index / len(masks), "Building surfaces")
        meshes[name] = extract_mesh(**arguments, smooth=True)
    return meshes


def create_poly_data(mesh: Mesh) -> Any:
    points = vtkPoints()
    points.SetData(numpy_to_vtk(np.ascontiguousarray(mesh["points"]), deep=True))
    triangles = vtkCellArray()
    triangles.SetData(3, numpy_to_vtkIdTypeArray(np.ascontiguousarray(mesh["triangles"], np.int64).ravel(), deep=True))
    poly_data = vtkPolyData()
    poly_data.SetPoints(points)
    poly_data.SetPolys(triangles)
    poly_data.GetPointData().SetNormals(numpy_to_vtk(np.ascontiguousarray(mesh["normals"]), deep=True))
    return poly_data


def get_box_to_ras(ijk_to_ras: np.ndarray, box: tuple[slice, ...]) -> np.ndarray:
    """The IJK-to-RAS matrix of `array[box]`, where `box` may have steps."""
    box_to_ijk = np.diag([*(span.step or 1 for span in box[::-1]), 1.0])
    box_to_ijk[:3, 3] = [span.start or 0 for span in box[::-1]]
    return ijk_to_ras @ box_to_ijk
