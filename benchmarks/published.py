"""Figures published by Wang et al. 2021, "Hyperbolic Geometry is Not Necessary"."""

# Tables 2 and 4: test (MRR, Hits@10, Hits@1) at 32 dimensions, on WN18RR and on FB15k-237.
RESULTS = {
    "rotate": ((0.387, 0.491, 0.330), (0.290, 0.458, 0.208)),
    "tucker": ((0.428, 0.474, 0.401), (0.306, 0.475, 0.223)),
    "mure": ((0.458, 0.525, 0.421), (0.313, 0.489, 0.226)),
    "refe": ((0.455, 0.521, 0.419), (0.302, 0.474, 0.216)),
    "rote": ((0.463, 0.529, 0.426), (0.307, 0.482, 0.220)),
    "atte": ((0.456, 0.526, 0.419), (0.311, 0.488, 0.223)),
    "murp": ((0.465, 0.544, 0.420), (0.323, 0.501, 0.235)),
    "refh": ((0.447, 0.518, 0.408), (0.312, 0.489, 0.224)),
    "roth": ((0.472, 0.553, 0.428), (0.314, 0.497, 0.223)),
    "atth": ((0.466, 0.551, 0.419), (0.324, 0.501, 0.236)),
    "rotl": ((0.469, 0.550, 0.426), (0.320, 0.500, 0.229)),
    "rot2l": ((0.475, 0.554, 0.434), (0.326, 0.503, 0.237)),
    "rot2l-nomid": ((0.474, 0.554, 0.435), (0.317, 0.497, 0.229)),
    "rot2l-nodis": ((0.463, 0.543, 0.426), (0.316, 0.492, 0.226)),
    "rotl-nodis": ((0.467, 0.549, 0.420), (0.316, 0.495, 0.227)),
}
RESULTS |= {"rotl_paper": RESULTS["rotl"], "rot2l_paper": RESULTS["rot2l"]}

# Table 3: hierarchy score, curvature, then Hits@10 of RotE, RotH, RotL and Rot2L.
RELATIONS = {
    "_hypernym": (1.00, -2.46, 0.242, 0.250, 0.247, 0.254),
    "_derivationally_related_form": (0.07, -3.84, 0.960, 0.970, 0.967, 0.968),
    "_instance_hypernym": (1.00, -0.82, 0.533, 0.480, 0.496, 0.467),
    "_verb_group": (0.07, -0.50, 0.974, 0.974, 0.974, 0.974),
    "_also_see": (0.36, -2.09, 0.634, 0.643, 0.625, 0.688),
    "_has_part": (1.00, -1.43, 0.343, 0.349, 0.329, 0.334),
    "_member_of_domain_usage": (1.00, -0.74, 0.375, 0.292, 0.417, 0.417),
    "_member_of_domain_region": (1.00, -0.78, 0.365, 0.269, 0.385, 0.442),
    "_similar_to": (0.07, -1.00, 1.000, 1.000, 0.667, 1.000),
    "_member_meronym": (1.00, -2.90, 0.342, 0.395, 0.405, 0.451),
    "_synset_domain_topic_of": (0.99, -0.69, 0.382, 0.408, 0.439, 0.443),
}

# Section 4.4: relation parameters, for n relations and d dimensions.
PARAMETERS = {
    "rote": lambda n, d: 2 * n * d,
    "roth": lambda n, d: (3 * n + 1) * d,
    "rotl": lambda n, d: 2 * (n + 1) * d,
    "rot2l": lambda n, d: (2 * n + 5) * d,
}
