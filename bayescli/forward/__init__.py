"""Forward models h(f), which map the unknowns to the predicted data.

Each spec type is one module and one line of the registry below. `bayescli.forward.base` explains how to add one.
The remaining modules support the models that run outside the expression graph: `external` and `concurrency` serve all
of them, `program` serves `command`, `umbridge_client` serves `umbridge`, and the others serve `python`.
"""

# The class for each value of `forward.type`, as "module:Class". Only the module that a spec selects is imported.
FORWARD_MODELS = {
    "identity": "bayescli.forward.identity:IdentityModel",
    "matrix": "bayescli.forward.matrix:MatrixModel",
    "formula": "bayescli.forward.formula:FormulaModel",
    "convolution": "bayescli.forward.convolution:ConvolutionModel",
    "radon": "bayescli.forward.radon:RadonModel",
    "rays": "bayescli.forward.rays:RayModel",
    "python": "bayescli.forward.python:PythonModel",
    "command": "bayescli.forward.command:CommandModel",
    "umbridge": "bayescli.forward.umbridge:UmBridgeModel",
    "ode": "bayescli.forward.ode:OdeModel",
    "diffusion": "bayescli.forward.diffusion:DiffusionModel",
    "eit": "bayescli.forward.eit:EitModel",
    "heat": "bayescli.forward.heat:HeatModel",
}
