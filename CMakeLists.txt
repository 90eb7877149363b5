cmake_minimum_required(VERSION 3.20...3.28 FATAL_ERROR)

project(LungCAD)

# The catalog reads these lines as text, so they hold no variables. Resources/set_repository_url.py sets the URLs.
set(EXTENSION_HOMEPAGE "https://example.invalid/SlicerLungCAD")
set(EXTENSION_CONTRIBUTORS "The LungCAD contributors")
set(EXTENSION_DESCRIPTION "Reads a chest CT: finds, measures and follows lung nodules, applies Lung-RADS, Fleischner or BTS, maps interstitial patterns by lobe, and drafts the findings and impression. For research use.")
set(EXTENSION_ICONURL "https://example.invalid/SlicerLungCAD/raw/main/Resources/LungCAD.png")
set(EXTENSION_SCREENSHOTURLS "https://example.invalid/SlicerLungCAD/raw/main/Resources/Screenshots/nodule-exam.png")
set(EXTENSION_DEPENDS "PyTorch")

find_package(Slicer REQUIRED)
include(${Slicer_USE_FILE})

# Ships all that the given files and folders hold. Slicer installs nothing that is not listed, nor any path with "..".
function(lungcad_ship name)
  cmake_parse_arguments(PARSE_ARGV 1 SHIP "" "" "FILES;FOLDERS;OPTIONS")
  list(TRANSFORM SHIP_FOLDERS APPEND "/*")
  file(GLOB_RECURSE resources RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS ${SHIP_FOLDERS})
  list(FILTER resources EXCLUDE REGEX "__pycache__|/[.]")
  set(scripts ${SHIP_FILES} ${resources})
  list(FILTER scripts INCLUDE REGEX "[.]py$")
  list(FILTER resources EXCLUDE REGEX "[.]py$")
  slicerMacroBuildScriptedModule(NAME ${name} SCRIPTS ${scripts} RESOURCES ${resources} ${SHIP_OPTIONS})
endfunction()

# Ships the module in the current folder, and registers its self-test with CTest.
function(lungcad_add_module name)
  lungcad_ship(${name} FILES ${name}.py FOLDERS ${name}Lib Resources OPTIONS WITH_GENERIC_TESTS)
  if(BUILD_TESTING)
    slicer_add_python_unittest(SCRIPT ${name}.py)
  endif()
endfunction()

lungcad_ship(LungCADPackages FOLDERS lungcad_core lungcad_slicer)
add_subdirectory(ILDClassifier)
add_subdirectory(NoduleClassifier)

include(${Slicer_EXTENSION_GENERATE_CONFIG})
include(${Slicer_EXTENSION_CPACK})
