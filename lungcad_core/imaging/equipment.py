"""Telling a CT scanner's name from that of software which only re-saved its images."""

import re

_SCANNER_VENDORS = re.compile(
    r"\b(ge|general electric|siemens|philips|toshiba|canon|hitachi|fujifilm|picker|marconi|elscint|imatron|shimadzu|"
    r"neusoft|nms|pnms|uih|united imaging|samsung|neurologica|anke|minfound|sinovision)\b"
)
_SOFTWARE = re.compile(
    r"\b("
    # Treatment planning systems and their vendors
    r"adac|pinnacle\d?|cms|xio|monaco|focal|oncentra|mosaiq|eclipse|aria|varian|elekta|raystation|raysearch|"
    r"brainlab|iplan|tomotherapy|accuray|mim|mimvista|velocity|"
    # Viewers and workstations
    r"osirix|horos|pixmeo|slicer|3dslicer|radiant|weasis|terarecon|aquarius|intuition|vitrea|vital images|mevis\w*|"
    r"materialise|mimics|syngo ?via|leonardo|mmwp|intellispace|portal|advantage|aw|volume viewer|\w*workstation|"
    r"workspace|viewer|"
    # Archives
    r"\w*pacs|agfa|impax|sectra|carestream|synapse|centricity|mckesson|visage|intelerad|infinitt|orthanc|dcm4che\w*|"
    # Toolkits and converters
    r"plastimatch|matlab|mathworks|cerr|dcmtk|gdcm|itk|simpleitk|vtk|pydicom|highdicom|pixelmed|nifti2dicom|dicomcleaner"
    r")\b"
)
_PLACEHOLDER = re.compile(r"((anon\w*|unknown|removed|redacted|de ?identified|none|n a|manufacturer|model|name) ?)+")


def is_resaving_software(equipment_name: str) -> bool:
    """Return whether a manufacturer and model name a planning system, viewer, archive or toolkit."""
    return bool(_SOFTWARE.search(_normalize_name(equipment_name)))


def is_scanner_name(equipment_name: str, has_acquisition_attributes: bool = True) -> bool:
    """Return whether a manufacturer and model can be those of the scanner.

    Software that builds new images drops the acquisition attributes, such as the tube voltage and the kernel. Without
    them, only a name that includes a CT vendor is accepted.
    """
    name = _normalize_name(equipment_name)
    if not name or _SOFTWARE.search(name) or _PLACEHOLDER.fullmatch(name):
        return False
    return has_acquisition_attributes or bool(_SCANNER_VENDORS.search(name))


def _normalize_name(equipment_name: str) -> str:
    return re.sub(r"[\W_]+", " ", equipment_name.lower()).strip()
