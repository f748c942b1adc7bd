from .denoising.api import denoise as denoise
from .denoising.api import train as train
from .denoising.check import Check as Check
from .denoising.check import check as check
from .denoising.noise.fit import estimate_noise as estimate_noise
from .denoising.noise.model import NoiseModel as NoiseModel
from .denoising.patches.geometry import Geometry as Geometry
from .denoising.priors.compact.network import Architecture as Architecture
from .denoising.priors.paper.architecture import PaperArchitecture as PaperArchitecture
from .denoising.priors.prior import Prior as Prior
from .denoising.priors.prior import load_prior as load_prior
from .denoising.regions import measure_regions as measure_regions
from .denoising.run.result import Denoised as Denoised
from .errors import InputError as InputError
from .fibres.api import restore_cores as restore_cores
from .fibres.api import restore_frames as restore_frames
from .fibres.calibration.bundle import Bundle as Bundle
from .fibres.calibration.bundle import calibrate_bundle as calibrate_bundle
from .fibres.calibration.bundle import load_bundle as load_bundle
from .fibres.calibration.finding import find_cores as find_cores
from .fibres.mcmc.posterior import Cores as Cores
from .fibres.restored import Restored as Restored
from .io.centres import read_centres as read_centres
from .io.read import read as read
from .io.write import write as write
from .stack import Stack as Stack

__version__: str
