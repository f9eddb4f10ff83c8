name: scattering
