"""Radiomic features against the reference values of the IBSI manual's digital phantom, and on scans."""

from dataclasses import replace

import numpy as np
import pytest
from dicom_writer import reorient_scan

import lungcad_core as lc
from lungcad_core.nodule.radiomics import radiomic_features
from lungcad_core.nodule.radiomics.extraction import compute_ibsi_features

PHANTOM = "14411 14611 41641 44641  14411 11611 01311 44611  14400 11111 11011 11611  14400 11111 11111 11611"
"""Row by row and slice by slice, in voxels of 2 mm. 0 is outside the region."""
DISTRIBUTION = """mean 2.15 var 3.05 skew 1.08 kurt -0.355 median 1 min 1 p10 1 p90 4 max 6 iqr 3 range 5 mad 1.55
    rmad 1.11 medad 1.15 cov 0.812 qcod 0.6"""
PUBLISHED = {
    "morph": """vol 556 approx_vol 592 area 388 av 0.698 comp_1 0.0411 comp_2 0.599 sph_dispr 1.19 sphericity 0.843
        asphericity 0.186 com 0.672 diam 13.1 pca_major 11.4 pca_minor 9.31 pca_least 8.54 pca_elongation 0.816
        pca_flatness 0.749 v_dens_aabb 0.869 a_dens_aabb 0.866 v_dens_aee 1.17 v_dens_conv_hull 0.961
        a_dens_conv_hull 1.03 integ_int 1200""",
    "stat": f"{DISTRIBUTION} energy 567 rms 2.77",
    "ih": f"{DISTRIBUTION} mode 1 entropy 1.27 uniformity 0.512 max_grad 8 max_grad_gl 3 min_grad -50 min_grad_gl 1",
    "cm": """joint_max 0.503 joint_avg 2.14 joint_var 3.1 joint_entr 2.4 diff_avg 1.43 diff_var 3.06 diff_entr 1.56
        sum_avg 4.29 sum_var 7.07 sum_entr 1.92 energy 0.303 contrast 5.32 dissimilarity 1.43 inv_diff 0.677
        inv_diff_norm 0.851 inv_diff_mom 0.618 inv_diff_mom_norm 0.898 inv_var 0.0604 corr 0.157 auto_corr 5.06
        clust_tend 7.07 clust_shade 16.6 clust_prom 145 info_corr_1 -0.157 info_corr_2 0.52""",
    "rlm": """sre 0.705 lre 3.06 lgre 0.603 hgre 9.7 srlge 0.352 srhge 8.54 lrlge 2.39 lrhge 17.6 glnu 21.8
        glnu_norm 0.43 rlnu 26.9 rlnu_norm 0.513 r_perc 0.68 gl_var 3.46 rl_var 0.574 rl_entr 2.43""",
    "szm": """sze 0.255 lze 550 lgze 0.253 hgze 15.6 szlge 0.0256 szhge 2.76 lzlge 503 lzhge 1490 glnu 1.4
        glnu_norm 0.28 zsnu 1 zsnu_norm 0.2 z_perc 0.0676 gl_var 2.64 zs_var 331 zs_entr 2.32""",
    "dzm": """sde 1 lde 1 lgze 0.253 hgze 15.6 sdlge 0.253 sdhge 15.6 ldlge 0.253 ldhge 15.6 glnu 1.4 glnu_norm 0.28
        zdnu 5 zdnu_norm 1 z_perc 0.0676 gl_var 2.64 zd_var 0 zd_entr 1.92""",
    "ngt": "coarseness 0.0296 contrast 0.584 busyness 6.54 complexity 13.5 strength 0.763",
    "ngl": """lde 0.045 hde 109 lgce 0.693 hgce 7.66 ldlge 0.00963 ldhge 0.736 hdlge 102 hdhge 235 glnu 37.9
        glnu_norm 0.512 dcnu 4.86 dcnu_norm 0.0657 dc_perc 1 gl_var 3.05 dc_var 22.1 dc_entr 4.4 dc_energy 0.0533""",
}
"""Zwanenburg et al., the IBSI reference manual (CC BY 4.0): 3D, and averaged where there are directions."""


def test_every_feature_has_its_published_value_to_three_digits():
    image = np.array([int(digit) for digit in PHANTOM.replace(" ", "")]).reshape(4, 4, 5)
    expected = {
        f"{family}_{name}": float(value)
        for family, text in PUBLISHED.items()
        for name, value in zip(text.split()[::2], text.split()[1::2], strict=True)
    }
    actual = compute_ibsi_features(image, image > 0, 2.0, 1, 1)
    assert {name: float(f"{value:.3g}") for name, value in actual.items()} == expected


def test_a_zones_distance_counts_from_the_edge_of_the_outline():
    image = np.ones((5, 5, 5))
    image[2, 2, 2] = 2
    image[1, 2, 2] = -5  # The second is dropped from the intensities, and is no hole.
    actual = compute_ibsi_features(image, np.ones(image.shape, bool), 1.0, 1, 1)
    assert (actual["dzm_lde"], actual["morph_approx_vol"], actual["stat_min"]) == ((1 + 3**2) / 2, 125, 1)


def test_a_uniform_region_has_no_correlation_and_no_contrast():
    actual = compute_ibsi_features(np.full((3, 3, 3), 40), np.ones((3, 3, 3), bool), 1.0, -1000, 25)
    assert (actual["cm_corr"], actual["ngt_contrast"], actual["stat_skew"], actual["ih_mean"]) == (None, 0, 0, 42)


@pytest.fixture(scope="module")
def ellipsoid():
    """Semi-axes of 10, 8 and 6 mm, on uneven slices from a tilted gantry. HU rise by 5 a millimetre to the left."""
    heights = np.cumsum(np.resize([1.0, 1.4], 30))
    origins = np.column_stack([np.zeros(30), 0.3 * heights, heights])
    scan = lc.Scan(np.full((30, 64, 64), -850, np.int16), origins, np.array([0, 0.7, 0]), np.array([0.6, 0, 0]))
    offsets = scan.point_at(np.moveaxis(np.indices(scan.hu.shape), 0, -1)) - (19, 27, 18)
    radii = np.linalg.norm(offsets / (10, 8, 6), axis=-1)
    scan.hu[radii < 1.4] = np.rint(5 * offsets[radii < 1.4, 0]) - 200
    return scan, lc.assess_outline(scan, radii < 1)


def test_resampling_keeps_true_shape_and_density(ellipsoid):
    actual = radiomic_features(*ellipsoid).features
    assert actual["morph_approx_vol"] == pytest.approx(4 / 3 * np.pi * 480, rel=0.03)
    assert (actual["morph_pca_elongation"], actual["morph_pca_flatness"]) == pytest.approx((0.8, 0.6), abs=0.02)
    assert (actual["stat_mean"], actual["stat_var"] ** 0.5) == pytest.approx((-200, 50 / 5**0.5), abs=1)


def test_the_order_of_a_files_axes_changes_nothing(ellipsoid):
    scan = lc.Scan.from_array(ellipsoid[0].hu, (0.6, 0.7, 1.5))
    marked = replace(scan, hu=np.where(ellipsoid[1].mask_on(ellipsoid[0]), 0, -850).astype(np.int16))
    turned, mask = (reorient_scan(entry, (1, 2, 0), (True, False, True)) for entry in (scan, marked))
    expected = radiomic_features(scan, lc.assess_outline(scan, marked.hu == 0)).features
    assert radiomic_features(turned, lc.assess_outline(turned, mask.hu == 0)).features == pytest.approx(expected)


def test_what_cannot_be_measured_says_why(ellipsoid):
    scan, nodule = ellipsoid
    gapped = radiomic_features(scan, replace(nodule, volume_mm3=None))
    speck = radiomic_features(scan, replace(nodule, mask=np.zeros_like(nodule.mask)))
    assert not gapped.features and "gapped" in gapped.note and not speck.features and "fewer than 8" in speck.note
    with pytest.raises(lc.LungCADError, match="bins of 0 HU"):
        radiomic_features(scan, nodule, bin_hu=0)
