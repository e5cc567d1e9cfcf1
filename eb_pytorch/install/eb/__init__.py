"""Read, edit and extend EasyBuild. These modules hold no decision about an install."""
